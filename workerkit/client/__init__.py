"""The broker as a program's own code uses it: connections, publishing, polling, dead letters."""
