"""The commands: the only layer that prints, exits or reads the configuration."""
