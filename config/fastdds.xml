<?xml version="1.0" encoding="UTF-8"?>
<!-- A Fast DDS profile for large images and point clouds. The default 512 kB shared-memory segment
     overflows, and lost data is retransmitted only after 3 s. The sender's segment size applies.
     The other transports, and therefore the discovery range, stay as ROS configures them. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_shm</transport_id>
      <type>SHM</type>
      <segment_size>67108864</segment_size>
      <port_queue_capacity>4096</port_queue_capacity>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="large_messages" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_shm</transport_id>
      </userTransports>
    </rtps>
  </participant>
</profiles>
