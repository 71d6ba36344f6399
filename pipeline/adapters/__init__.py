"""Hopline's graphs as parts of other frameworks. Each needs the extra of its name."""
