"""The video denoiser: small networks that steer cheap filters, to keep up with a webcam."""
