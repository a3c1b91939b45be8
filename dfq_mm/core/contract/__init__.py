"""What a method may ask of a host, what a host calls on a method, and how a list of them runs."""
