"""The HTML page: its template, styles and scripts, and the data that they show.

Verdicts are put into words here, by the functions that the other reports use. The scripts only
lay them out. `rows` is what the list needs of every test, and `details` is the rest.
"""
