"""The programs that execute cases, one a language, each in processes of its own.

A runner takes a mailbox folder, a device, the number of ranks and the harness's process id. It
describes itself in `0.RANK.reply`, then answers each `N.RANK.request` with `N.RANK.reply`. Files,
unlike pipes, reach the ranks that `mpirun` starts, and nothing that MLX prints can corrupt them.
"""
