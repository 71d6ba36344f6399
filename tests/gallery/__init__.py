"""`make models`: published models, streamed at full size and compared with their offline output."""
