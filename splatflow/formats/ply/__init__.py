"""PLY: any dialect, the standard layout, and PlayCanvas's compressed one."""
