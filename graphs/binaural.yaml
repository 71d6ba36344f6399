version: 1
description: Places a sound around a listener on headphones, in a small room, at 48 kHz.
latency: 24ms
params:
  trajectory: null
  azimuth: 0
  elevation: 0
  distance: 1
  orbit: 0
  yaw: 0
  model: binaural
  solver: auto
  steps: null
nodes:
  input:   {type: audio_in}
  mono:    {type: downmix}
  wide:    {type: resample, rate: 48000}
  path:    &pose
           {type: pose, trajectory: $trajectory, azimuth: $azimuth, elevation: $elevation,
            distance: $distance, orbit: $orbit, yaw: $yaw}
  far:     {type: distance, from: {in: wide, pose: path}}
  centred: {type: remove_offset}
  stft:    {type: stft, window: 512, hop: 256}
  frames:  *pose  # the same path, once a frame
  flow:    {type: spatial_flow, from: {in: stft, pose: frames}, model: $model, solver: $solver, steps: $steps}
  istft:   {type: istft}
  output:  {type: audio_out}
