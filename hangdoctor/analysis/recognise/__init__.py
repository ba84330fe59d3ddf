"""What each thread and task waits in, and its role, from its system call and the rule rows."""
