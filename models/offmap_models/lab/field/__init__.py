"""`offmap bench field`: offmap and two plain baselines on a real robot's logs."""
