# A four-legged robot with a pan and tilt head bows and nods.
@Servo
name   max  min  offset;
  s1    90    -       -;
  s2   180    -       -;
  s3   -90    -       -;  # mounted in reverse
  s4  -180    -       -;
@

@Action
s1.A  s2.A  s3.A  s4.A  s5.A  s6.A  s7.A  s8.A  s9.A  s10.A  spk.F  spk.delay;
  45    30    45    30    45    30    45    30    90     90     10         50;  # stand
   -    34     -    34     -    26     -    26     -    105      -          -;
   -    38     -    38     -    22     -    22     -     90      -          -;
   -    42     -    42     -    18     -    18     -    105      -          -;
   -    46     -    46     -    14     -    14     -     90      -          -;
   -    50     -    50     -    10     -    10     -    105      -          -;
@
