"""Message workers: decorate a function, and let a TOML policy settle what it returns or raises."""
