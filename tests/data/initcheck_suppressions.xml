<?xml version="1.0" encoding="utf-8"?>
<ComputeSanitizerOutput>
  <record>
    <kind>Initcheck</kind>
    <what>
      <text>Uninitialized __global__ memory read of size 4 bytes</text>
      <size>4</size>
    </what>
    <where>
      <func>loop_add_fusion</func>
    </where>
  </record>
  <record>
    <kind>InitcheckApiError</kind>
    <level>Error</level>
    <what>
      <text>Host API uninitialized memory access</text>
      <accessSize>4</accessSize>
    </what>
  </record>
</ComputeSanitizerOutput>
