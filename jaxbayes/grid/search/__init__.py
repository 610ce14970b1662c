"""Find where the mass lies, before any rule is laid."""
