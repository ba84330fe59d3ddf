"""This process's own use of Linux: /proc, libc, and children that can be abandoned."""
