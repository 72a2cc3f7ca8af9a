"""The formats that robots are logged in: LeRobot datasets, ROS bags and demonstration HDF5."""
