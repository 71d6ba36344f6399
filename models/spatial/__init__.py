"""What places a sound: measured head responses, and poses over time."""
