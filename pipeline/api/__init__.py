"""What `import hopline` gives: `load`, `Graph` and `streamify`."""
