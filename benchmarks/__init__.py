"""Timings of the public calls beside their peers: `./run bench [name]`."""
