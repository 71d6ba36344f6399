"""The `speak` node, and the Piper voice that runs inside it."""
