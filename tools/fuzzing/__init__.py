"""What tools/fuzz.py is made of. A target is a module with `samples()`, `mutate(case, random)` and `run(call)`."""
