// An invented valley aquifer, in metres. `gmsh -2 valley.geo` writes valley.msh.
h = 150;
Point(1) = {0, 500, 0, h};     Point(2) = {1100, 150, 0, h};  Point(3) = {2400, 300, 0, h};
Point(4) = {3800, 0, 0, h};    Point(5) = {4000, 1000, 0, h}; Point(6) = {3700, 2100, 0, h};
Point(7) = {2500, 2200, 0, h}; Point(8) = {1200, 1750, 0, h}; Point(9) = {0, 1600, 0, h};
Spline(1) = {1, 2, 3, 4}; Spline(2) = {4, 5, 6}; Spline(3) = {6, 7, 8, 9}; Line(4) = {9, 1};

// Bedrock comes to the surface here.
Point(10) = {2100, 1200, 0, h};
Point(11) = {2340, 1200, 0, 0.7 * h}; Point(12) = {1860, 1200, 0, 0.7 * h};
Circle(5) = {11, 10, 12}; Circle(6) = {12, 10, 11};

Curve Loop(1) = {1, 2, 3, 4}; Curve Loop(2) = {5, 6};
Plane Surface(1) = {1, 2};
Physical Curve("upstream") = {4};
Physical Curve("lake") = {2};
Physical Curve("hills") = {1, 3};
Physical Curve("outcrop") = {5, 6};
Physical Surface("aquifer") = {1};
