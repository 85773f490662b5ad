"""A model of a script's own class: how it is called, described, and copied to serve as its truth."""
