version: 1
description: Places a sound around a listener on headphones, exactly, by a SOFA file of yours.
latency: 16ms
params:
  sofa: null
  trajectory: null
  azimuth: 0
  elevation: 0
  distance: 1
  orbit: 0
  yaw: 0
nodes:
  input:  {type: audio_in}
  mono:   {type: downmix}
  path:   {type: pose, trajectory: $trajectory, azimuth: $azimuth, elevation: $elevation,
           distance: $distance, orbit: $orbit, yaw: $yaw}
  ears:   {type: hrtf, from: {in: mono, pose: path}, sofa: $sofa}
  output: {type: audio_out}
