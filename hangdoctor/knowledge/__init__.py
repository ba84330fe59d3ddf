"""What hangdoctor knows about other people's code and hardware, as data."""
