"""Steps plans: queues, slots, streams and the live clock."""
