# A mixed woodland with canopy gaps, under 25 views 5 m apart with RTK-grade poses.
woodland: {height: 18, plant_area_index: 4, ages: 0.5, understorey: 0.1, gaps: 0.3}
species: {birch: 1, oak: 1, spruce: 1, pine: 1}
survey: {grid: 5, spacing: 5, altitude: 45, slabs: 1, label_size: 50}
faults: {position_error: 0.02, angle_error: 0.05, noise: 0.005, jpeg: 90}
