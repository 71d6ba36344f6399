"""What a published Piper voice needs: its files, and text as phrases and phonemes."""
