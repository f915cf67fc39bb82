"""What outlives the process: the state directory, transcripts, ids and the model store."""
