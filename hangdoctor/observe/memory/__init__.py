"""Another process's memory, and the ELF modules loaded in it."""
