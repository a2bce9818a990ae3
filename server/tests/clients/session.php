<?php
// Counts a visit in a PHP session, and prints the count. Its settings come from the command line.
session_id('visitor');
session_start() or exit(1);
$_SESSION['visits'] = ($_SESSION['visits'] ?? 0) + 1;
session_write_close();
echo $_SESSION['visits'];
