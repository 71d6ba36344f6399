"""What codecs, bitstreams and live runs agree on about tokens."""

UNUSED = -1
"""The token of a stage that was not sent. A frame with no other is a lost one."""
