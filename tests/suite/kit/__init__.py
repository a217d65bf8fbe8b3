"""What the tests and the scripts that they launch have in common. It runs on Python 3.6."""
