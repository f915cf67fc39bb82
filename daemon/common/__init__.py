"""What every other part uses: errors, tokens, priorities, worker threads, timings and events."""
