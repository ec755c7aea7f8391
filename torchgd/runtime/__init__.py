"""What every part runs on: threads, devices, processes, files and the compiler."""
