"""One TOML file for each `--target`. docs/targets.md describes the format."""
