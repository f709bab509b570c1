from tdfs.data.places import take_seeds as take_seeds
