"""The program that the caller streams to its workers, and the interpreter that runs it in every replica."""
