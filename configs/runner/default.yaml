# One process, on a GPU if there is one.
{}
