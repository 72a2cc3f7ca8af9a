"""ROS 2 and LeRobot: what their logs and their live loops share, and the monitors for those loops."""
