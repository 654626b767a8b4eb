"""The package's version, in a module that the build can read without importing anything."""

VERSION = "0.1.0"
