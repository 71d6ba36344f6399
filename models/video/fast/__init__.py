"""The video denoiser that keeps up with a webcam: small networks that steer cheap filters."""
