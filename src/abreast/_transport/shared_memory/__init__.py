"""The transport for CPU replicas on one machine, which map the same memory and so copy little."""
