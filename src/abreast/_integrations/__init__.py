"""This package holds the little that other libraries need. It imports none of them unless the user has done so."""
