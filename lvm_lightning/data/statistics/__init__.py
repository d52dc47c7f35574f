"""What a table's cells show: their centres, scales, outliers and copies."""
