"""Starting a job, watching it, and acting on the verdict."""
