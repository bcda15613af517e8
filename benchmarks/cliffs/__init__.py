"""Every option of the fused call against the plain one."""
