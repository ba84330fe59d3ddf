"""Stack dumps: py-spy's, pystack's, faulthandler's and the debuggers'."""
