"""The exact GP of one time in O(n), by a Kalman filter and smoother."""
