"""Native code: stack unwinding, and glibc's thread structures."""
