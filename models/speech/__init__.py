"""Small models over Mel bands: a codec, voice activity and keywords."""
