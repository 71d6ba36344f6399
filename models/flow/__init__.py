"""One family of flow-matching models over spectra. A task is a corruption and a configuration."""
