description: A class of one's own that trains, and whose spec says what it can run
_target_: averaged.Averaged
