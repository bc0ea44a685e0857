import os

# The tests run more processes than there are cores, where threads that wait by spinning only hold up the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
